"""What release 0.2.0 read otherwise. Where a run's data has one of these, a resume can say why it differs.

Readers record them as they record notes, and they are shown only then.
"""

JSON_COLUMN = "a field of mixed types was trained as JSON text"
PARTS_AS_TEXT = "the parts of a message were trained as JSON text"
TOOL_AS_TEXT = "a part of a tool or of a call was trained as quoted text"
MESSAGES_AS_TEXT = "messages were trained as the text that spells them"
PROMPT_TWICE = "the prompt stood twice"
FLAG_AS_TEXT = "an answer was counted although its flag says not to"
LATE_ANSWERS = "answers that no sequence can reach were prepared"

CORRECTIONS = (
    JSON_COLUMN,
    PARTS_AS_TEXT,
    TOOL_AS_TEXT,
    MESSAGES_AS_TEXT,
    PROMPT_TWICE,
    FLAG_AS_TEXT,
    LATE_ANSWERS,
)
