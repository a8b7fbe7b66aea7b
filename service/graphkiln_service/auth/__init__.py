"""Who may call: API keys, hosts and origins, rates, and the service's certificate."""
