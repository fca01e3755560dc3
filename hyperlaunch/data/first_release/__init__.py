"""What a run stored by release 0.1.0 needs to resume, where that release rendered its data wrongly."""
