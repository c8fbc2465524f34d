-- Stores when authors were forgotten, keeping the latest time of each, and has the next build trim the catalogue's log.
-- KEYS: the hash of erasure times, the log's head, and its trim marker; all in one slot.
-- ARGV: pairs of an author key and Unix milliseconds.
for index = 1, #ARGV, 2 do
  if tonumber(redis.call('HGET', KEYS[1], ARGV[index]) or -1) < tonumber(ARGV[index + 1]) then
    redis.call('HSET', KEYS[1], ARGV[index], ARGV[index + 1])
  end
end
local head = redis.call('GET', KEYS[2])
if head then redis.call('SET', KEYS[3], head) end
