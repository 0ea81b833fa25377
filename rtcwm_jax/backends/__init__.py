"""The backends. Each is a module with the functions of `choice.Backend`, ranked in `choice.RANKED`."""
