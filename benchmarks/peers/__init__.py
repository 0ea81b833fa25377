"""Other implementations, which the cases time beside ours. Those in torch are imported only when used."""
