"""Drawing what masks describe as plain data. Only `drawing` loads matplotlib."""
