"""`attention`: checking a call, splitting it over devices and sending it to a backend."""
