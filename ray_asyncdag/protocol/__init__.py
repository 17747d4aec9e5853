"""What the driver and the actors must agree on."""
