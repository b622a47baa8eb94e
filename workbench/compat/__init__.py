"""Every use of a private part of JAX, Orbax or Tokamax."""
