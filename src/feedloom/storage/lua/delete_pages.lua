-- Deletes some of a user's pages, and retracts their rows in the feedback log.
-- KEYS: the user's pages, the log and its head. ARGV: a token for the log; then each page and its retraction.
local retractions = {}
for index = 2, #ARGV, 2 do
  if redis.call('ZREM', KEYS[1], ARGV[index]) == 1 then retractions[#retractions + 1] = ARGV[index + 1] end
end
if #retractions > 0 then append_feedback(KEYS[2], KEYS[3], ARGV[1], table.concat(retractions)) end
