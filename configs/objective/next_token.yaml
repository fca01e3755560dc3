# Predict each next token.
kind: next_token
