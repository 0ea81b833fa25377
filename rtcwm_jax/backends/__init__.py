"""The backends. Each module has `refusal(call)`, a reason or None, and a differentiable `attend(call)`."""
