"""PyTorch modules and diffusers pipelines as flows. Only `flows` imports without PyTorch."""
