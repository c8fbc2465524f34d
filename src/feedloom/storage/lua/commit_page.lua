-- Writes a request's exposure and idempotency documents and, if none conflicts, its page.
-- KEYS: the documents, then those of `append_page`, which are omitted during a slot migration.
-- ARGV: the number of documents; each one's arguments for `compare_and_set`; then those of `append_page`.
-- Returns 1 after a conflict, or nil.
local document_count = tonumber(ARGV[1])
local start = 2
for index = 1, document_count do
  local _, has_conflict, next_start = compare_and_set(KEYS[index], start)
  if has_conflict then return 1 end
  start = next_start
end
if #KEYS > document_count then
  append_page(document_count + 1, start)
else
  redis.call('HDEL', KEYS[1], 'p') -- the recent pages, so that the next page registers its user and layout
end
