"""Drawing masks. Only `drawing.py` imports matplotlib, which is slow to import."""
