"""The protocols that clients speak. Each is an adapter in a package of its own."""
