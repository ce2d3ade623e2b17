"""The same app on Ray Serve. Placing, routing to and replacing the replicas is Ray's work."""
