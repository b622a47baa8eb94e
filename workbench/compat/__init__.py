"""What older run directories need, and every use of a private part of JAX or Orbax."""
