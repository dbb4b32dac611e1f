"""Who has which card: what `nodes`, `pods`, `top` and the page show."""
