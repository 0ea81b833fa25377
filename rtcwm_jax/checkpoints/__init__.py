"""Reads torch and safetensors files without torch, and puts their weights into Flax parameters."""
