"""What all routes share: keys, bodies, limits on open requests, and event streams."""
