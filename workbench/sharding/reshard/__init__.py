"""Plans that move an array from one spec to another, and running them."""
