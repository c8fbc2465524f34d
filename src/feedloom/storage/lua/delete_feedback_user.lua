-- Deletes a user's feedback document if it has only a version, and unregisters the user if they have no pages either.
-- KEYS: the feedback document, the user's pages, the partition's feedback users. ARGV: the user's digest.
if redis.call('HLEN', KEYS[1]) <= 1 then
  redis.call('DEL', KEYS[1])
  if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('SREM', KEYS[3], ARGV[1]) end
end
