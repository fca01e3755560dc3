"""From prompts to scored answers, and their files in the run folder."""
