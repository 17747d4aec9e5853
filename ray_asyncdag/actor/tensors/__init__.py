"""An actor's part in tensor transfers and collectives."""
