"""Running workers on many devices: handles, placement, supervision, RPC, Ray and collectives."""
