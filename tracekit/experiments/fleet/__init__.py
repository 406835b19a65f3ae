"""Real replicas of the engine on loopback, behind a router, with one planted fault."""
