"""What is visible: the masks that users build, check and pass around."""
