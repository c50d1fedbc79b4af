"""Many devices: handles to roles, the Ray actors that host them, and the embedded Ray."""
