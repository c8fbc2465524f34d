-- Compare-and-set of a namespace's deployment history.
-- KEYS: the history, the current deployment's name, the bundles to add, the bundles to drop; in one slot.
-- ARGV: the expected history or '', the new history, the current name or '', the number of bundles to add, and the
-- seconds for which a dropped bundle stays readable.
-- Returns 1 on success, 0 on a conflict, and -1 if a bundle to add has expired.
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
local last_added = 2 + tonumber(ARGV[4])
for i = 3, last_added do
  if redis.call('EXISTS', KEYS[i]) == 0 then return -1 end
end
redis.call('SET', KEYS[1], ARGV[2])  -- first, because only a script's first write can fail for lack of memory
if ARGV[3] == '' then redis.call('DEL', KEYS[2]) else redis.call('SET', KEYS[2], ARGV[3]) end
for i = 3, last_added do redis.call('PERSIST', KEYS[i]) end
for i = last_added + 1, #KEYS do redis.call('EXPIRE', KEYS[i], ARGV[5]) end
return 1
