from tests.data.conftest import own_cache as own_cache
from tests.data.conftest import tokenizer as tokenizer
