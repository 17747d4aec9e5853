"""What runs an actor's programs: a thread, or the actor's own event loop."""
