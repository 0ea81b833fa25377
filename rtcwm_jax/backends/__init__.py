"""The backends. Each is a module with the functions of `registry.Backend`, ranked in `registry.RANKED`."""
