"""Reading torch and safetensors files without torch, and putting their weights into Flax parameters."""
