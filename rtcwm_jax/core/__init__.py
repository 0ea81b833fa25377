"""`attention` itself: it checks a call, picks a backend, and runs its passes as a JAX primitive."""
