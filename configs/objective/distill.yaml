# Match the model that objective.teacher names.
kind: distill
