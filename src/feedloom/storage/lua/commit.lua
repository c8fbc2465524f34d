-- Writes exposure and idempotency documents of one partition.
-- KEYS: the documents. ARGV: "1" to stop at the first conflict; then each document's arguments for `compare_and_set`.
-- Returns the 0-based indices of the documents that conflicted, or nil, which is faster to send than an empty list.
local conflicts = {}
local start = 2
for index = 1, #KEYS do
  local _, has_conflict, next_start = compare_and_set(KEYS[index], start)
  if has_conflict then
    conflicts[#conflicts + 1] = index - 1
    if ARGV[1] == '1' then break end
  end
  start = next_start
end
return conflicts[1] and conflicts
