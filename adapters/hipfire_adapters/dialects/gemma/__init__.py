"""The chat format of Gemma 4, whose calls have bare keys, and a token in place of quotation marks.

    <|tool_call>call:get_weather{city:<|"|>Paris<|"|>,days:3}<tool_call|><|tool_response>

Calls, their results and the answer share one turn of the model, which stops at `<|tool_response>`.
"""
