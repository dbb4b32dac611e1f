"""Tells a node autoscaler, through placeholder pods, that waiting pods need another GPU node."""
