-- Reads a set's members and their neighbour lists in one round trip. Read-only.
-- KEYS (one slot): a matrix's members, lists.
-- ARGV: the set id, the maximum number of members.
-- Returns the set's row, then each member's list; or an empty array if the row is missing, split or too long.
local row = redis.call('HGET', KEYS[1], ARGV[1])
if not row or #row % 4 ~= 0 or #row > 4 * ARGV[2] then return {} end
local members = {}
for i = 1, #row / 4 do members[i] = string.sub(row, 4 * i - 3, 4 * i) end
local reply = redis.call('HMGET', KEYS[2], unpack(members))
table.insert(reply, 1, row)
return reply
