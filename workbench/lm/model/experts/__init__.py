"""A mixture of experts in place of a layer's MLP."""
