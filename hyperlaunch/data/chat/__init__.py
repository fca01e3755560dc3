"""From the many spellings of a chat to the text that its template writes, with nothing lost."""
