"""How Kueue counts shares: the rules that it is given, and the requests that they get wrong."""
