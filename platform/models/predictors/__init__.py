"""Small trained networks that steer a method: they judge tokens or drafts, and generate nothing themselves."""
