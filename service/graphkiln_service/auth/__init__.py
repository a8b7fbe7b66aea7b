"""Who may call: API keys, this host's users, hosts and origins, rates, and the certificate."""
