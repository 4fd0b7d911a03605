"""What is done with any model. Nothing here imports a concrete one."""
