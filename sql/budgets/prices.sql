-- The prices of current OpenAI and Anthropic models. Do not edit: this is the output of
-- `pg-agents prices refresh --print-sql`.
--
-- They come from genai-prices (https://github.com/pydantic/genai-prices), under this licence:
--
-- The MIT License (MIT)
--
-- Copyright (c) Pydantic Services Inc. 2025 to present
--
-- Permission is hereby granted, free of charge, to any person obtaining a copy
-- of this software and associated documentation files (the "Software"), to deal
-- in the Software without restriction, including without limitation the rights
-- to use, copy, modify, merge, publish, distribute, sublicense, and/or sell
-- copies of the Software, and to permit persons to whom the Software is
-- furnished to do so, subject to the following conditions:
--
-- The above copyright notice and this permission notice shall be included in all
-- copies or substantial portions of the Software.
--
-- THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR
-- IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY,
-- FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE
-- AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER
-- LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
-- OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE
-- SOFTWARE.

SELECT agents_private.store_prices('shipped', $prices$[
{"model":"gpt-5.4","api":"responses","input_usd_per_mtok":2.5,"output_usd_per_mtok":15,"options":{"cached_input_usd_per_mtok":0.25,"cache_write_usd_per_mtok":2.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":5,"output_usd_per_mtok":22.5,"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":5}]}},
{"model":"gpt-5.4-mini","api":"responses","input_usd_per_mtok":0.75,"output_usd_per_mtok":4.5,"options":{"cached_input_usd_per_mtok":0.075,"cache_write_usd_per_mtok":0.75,"context_window":400000}},
{"model":"gpt-5.4-nano","api":"responses","input_usd_per_mtok":0.2,"output_usd_per_mtok":1.25,"options":{"cached_input_usd_per_mtok":0.02,"cache_write_usd_per_mtok":0.2,"context_window":400000}},
{"model":"gpt-5.4-pro","api":"responses","input_usd_per_mtok":30,"output_usd_per_mtok":180,"options":{"cached_input_usd_per_mtok":30,"cache_write_usd_per_mtok":30,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":60,"output_usd_per_mtok":270,"cached_input_usd_per_mtok":60,"cache_write_usd_per_mtok":60}]}},
{"model":"gpt-5.5","api":"responses","input_usd_per_mtok":5,"output_usd_per_mtok":30,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":5,"context_window":1000000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":10,"output_usd_per_mtok":45,"cached_input_usd_per_mtok":1,"cache_write_usd_per_mtok":10}]}},
{"model":"gpt-5.5-pro","api":"responses","input_usd_per_mtok":30,"output_usd_per_mtok":180,"options":{"cached_input_usd_per_mtok":30,"cache_write_usd_per_mtok":30,"context_window":1000000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":60,"output_usd_per_mtok":270,"cached_input_usd_per_mtok":60,"cache_write_usd_per_mtok":60}]}},
{"model":"gpt-5.6-luna","api":"responses","input_usd_per_mtok":0.2,"output_usd_per_mtok":1.2,"options":{"cached_input_usd_per_mtok":0.02,"cache_write_usd_per_mtok":0.25,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":0.4,"output_usd_per_mtok":1.8,"cached_input_usd_per_mtok":0.04,"cache_write_usd_per_mtok":0.5}]}},
{"model":"gpt-5.6-sol","api":"responses","input_usd_per_mtok":5,"output_usd_per_mtok":30,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":10,"output_usd_per_mtok":45,"cached_input_usd_per_mtok":1,"cache_write_usd_per_mtok":12.5}]}},
{"model":"gpt-5.6-terra","api":"responses","input_usd_per_mtok":2,"output_usd_per_mtok":12,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":2.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":4,"output_usd_per_mtok":18,"cached_input_usd_per_mtok":0.4,"cache_write_usd_per_mtok":5}]}},
{"model":"gpt-6-astra","api":"responses","input_usd_per_mtok":10,"output_usd_per_mtok":50,"options":{"cached_input_usd_per_mtok":1,"cache_write_usd_per_mtok":12.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":20,"output_usd_per_mtok":75,"cached_input_usd_per_mtok":2,"cache_write_usd_per_mtok":25}]}},
{"model":"gpt-6-luna","api":"responses","input_usd_per_mtok":0.1,"output_usd_per_mtok":0.5,"options":{"cached_input_usd_per_mtok":0.01,"cache_write_usd_per_mtok":0.125,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":0.2,"output_usd_per_mtok":0.75,"cached_input_usd_per_mtok":0.02,"cache_write_usd_per_mtok":0.25}]}},
{"model":"gpt-6-sol","api":"responses","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":2.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":4,"output_usd_per_mtok":15,"cached_input_usd_per_mtok":0.4,"cache_write_usd_per_mtok":5}]}},
{"model":"gpt-6.1-sol","api":"responses","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":2.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":4,"output_usd_per_mtok":15,"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":5}]}},
{"model":"gpt-6.1-terra","api":"responses","input_usd_per_mtok":1,"output_usd_per_mtok":5,"options":{"cached_input_usd_per_mtok":0.05,"cache_write_usd_per_mtok":1.25,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":2,"output_usd_per_mtok":7.5,"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":2.5}]}},
{"model":"gpt-6.2-astra","api":"responses","input_usd_per_mtok":8,"output_usd_per_mtok":40,"options":{"cached_input_usd_per_mtok":0.4,"cache_write_usd_per_mtok":10,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":16,"output_usd_per_mtok":60,"cached_input_usd_per_mtok":0.8,"cache_write_usd_per_mtok":20}]}},
{"model":"gpt-6.2-sol","api":"responses","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":2.5,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":4,"output_usd_per_mtok":15,"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":5}]}},
{"model":"gpt-6.3-astra","api":"responses","input_usd_per_mtok":8,"output_usd_per_mtok":40,"options":{"cached_input_usd_per_mtok":0.4,"cache_write_usd_per_mtok":10,"context_window":1050000,"tiers":[{"above_input_tokens":272000,"input_usd_per_mtok":16,"output_usd_per_mtok":60,"cached_input_usd_per_mtok":0.8,"cache_write_usd_per_mtok":20}]}},
{"model":"claude-fable-5","api":"messages","input_usd_per_mtok":10,"output_usd_per_mtok":50,"options":{"cached_input_usd_per_mtok":1,"cache_write_usd_per_mtok":12.5,"context_window":1000000}},
{"model":"claude-fable-5-1","api":"messages","input_usd_per_mtok":10,"output_usd_per_mtok":50,"options":{"cached_input_usd_per_mtok":0.25,"cache_write_usd_per_mtok":12.5,"context_window":1000000}},
{"model":"claude-fable-5-2","api":"messages","input_usd_per_mtok":8,"output_usd_per_mtok":40,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":10,"context_window":1000000}},
{"model":"claude-haiku-4-5","api":"messages","input_usd_per_mtok":1,"output_usd_per_mtok":5,"options":{"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":1.25,"context_window":200000}},
{"model":"claude-haiku-5-5","api":"messages","input_usd_per_mtok":0.1,"output_usd_per_mtok":0.5,"options":{"cached_input_usd_per_mtok":0.01,"cache_write_usd_per_mtok":0.125,"context_window":1000000,"tiers":[{"above_input_tokens":100000,"input_usd_per_mtok":0.5,"output_usd_per_mtok":2.5,"cached_input_usd_per_mtok":0.05,"cache_write_usd_per_mtok":0.625}]}},
{"model":"claude-mythos-5-2","api":"messages","input_usd_per_mtok":8,"output_usd_per_mtok":40,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":10,"context_window":1000000}},
{"model":"claude-opus-4-5","api":"messages","input_usd_per_mtok":5,"output_usd_per_mtok":25,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":200000}},
{"model":"claude-opus-4-6","api":"messages","input_usd_per_mtok":5,"output_usd_per_mtok":25,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":1000000}},
{"model":"claude-opus-4-7","api":"messages","input_usd_per_mtok":5,"output_usd_per_mtok":25,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":1000000}},
{"model":"claude-opus-4-8","api":"messages","input_usd_per_mtok":5,"output_usd_per_mtok":25,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":1000000}},
{"model":"claude-opus-5","api":"messages","input_usd_per_mtok":5,"output_usd_per_mtok":25,"options":{"cached_input_usd_per_mtok":0.5,"cache_write_usd_per_mtok":6.25,"context_window":1000000}},
{"model":"claude-opus-5-5","api":"messages","input_usd_per_mtok":4,"output_usd_per_mtok":20,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":5,"context_window":1000000}},
{"model":"claude-opus-5-6","api":"messages","input_usd_per_mtok":4,"output_usd_per_mtok":20,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":5,"context_window":1000000}},
{"model":"claude-sonnet-4-5","api":"messages","input_usd_per_mtok":3,"output_usd_per_mtok":15,"options":{"cached_input_usd_per_mtok":0.3,"cache_write_usd_per_mtok":3.75,"context_window":200000,"tiers":[{"above_input_tokens":200000,"input_usd_per_mtok":6,"output_usd_per_mtok":22.5,"cached_input_usd_per_mtok":0.6,"cache_write_usd_per_mtok":7.5}]}},
{"model":"claude-sonnet-4-6","api":"messages","input_usd_per_mtok":3,"output_usd_per_mtok":15,"options":{"cached_input_usd_per_mtok":0.3,"cache_write_usd_per_mtok":3.75,"context_window":1000000}},
{"model":"claude-sonnet-5","api":"messages","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.2,"cache_write_usd_per_mtok":2.5,"context_window":1000000}},
{"model":"claude-sonnet-5-5","api":"messages","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":2.5,"context_window":1000000}},
{"model":"claude-sonnet-5-6","api":"messages","input_usd_per_mtok":2,"output_usd_per_mtok":10,"options":{"cached_input_usd_per_mtok":0.1,"cache_write_usd_per_mtok":2.5,"context_window":1000000}}
]$prices$::pg_catalog.jsonb);
