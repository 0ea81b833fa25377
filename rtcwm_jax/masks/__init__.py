"""What is visible: each kind of mask beside its way to tiles and its picture."""
