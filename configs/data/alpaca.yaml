# Records with `instruction`, `input` and `output`, and perhaps `system` and `history`. Set data.path.
fields:
  prompt: [instruction, input]
  completion: output
  as_chat: true
