"""TLS for the webhook."""
