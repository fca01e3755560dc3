# Learn from pairs of a chosen and a rejected answer.
kind: dpo
