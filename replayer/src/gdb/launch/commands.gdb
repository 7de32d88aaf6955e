# The commands that `pinball debug` adds to gdb.

set remotetimeout 3600
set breakpoint pending on

# The seek happens in a `continue`, so that gdb refreshes its threads and libraries.
define seek
  if $argc == 1
    monitor goto $arg0
    continue
  else
    help seek
  end
end
document seek
Go to a moment of the replay: seek POINT. `monitor count` shows the present one.
A POINT is a count, SYMBOL[:N], 0xADDRESS[:N], FILE:LINE[:N], @end or "@output:TEXT".
end

# gdb's own bookmarks work only with its own recorder. Replacing a command asks for consent.
define pinball-bookmarks
define bookmark
monitor bookmark
end
define goto-bookmark
if $argc == 1
monitor goto-bookmark $arg0
continue
else
help goto-bookmark
end
end
define info bookmarks
monitor bookmarks
end
define delete bookmark
if $argc == 0
monitor delete-bookmark
else
monitor delete-bookmark $arg0
end
end
end
with confirm off -- pinball-bookmarks
document bookmark
Mark this moment of the replay. `info bookmarks` lists the marks, and `delete bookmark N` drops one.
end
document goto-bookmark
Go to a bookmark: goto-bookmark N, goto-bookmark start, or goto-bookmark end.
end

# These would start or fork a live process. Here they move through the replay.
define pinball-restarts
define starti
goto-bookmark start
end
define run
starti
continue
end
define start
starti
tbreak -qualified main
continue
end
define checkpoint
bookmark
end
define restart
if $argc == 1
goto-bookmark $arg0
else
help restart
end
end
define info checkpoints
monitor bookmarks
end
end
with confirm off -- pinball-restarts
document starti
Go back to the program's first instruction.
end
document run
Replay the program again from its start. It has the recorded arguments, whichever are given.
end
document start
Replay the program again up to `main`.
end
document checkpoint
The same as `bookmark`.
end
document restart
Go to a checkpoint or a bookmark: restart N.
end

# What a call of a function has changed lasts to the end of its command.
define pinball-forget
  if $_thread
    monitor forget
    with stack-cache off -- echo
  end
end
document pinball-forget
Drop what calls of functions have changed.
end

# The packet for a reverse step names no thread. A read of memory just before it does.
define pinball-show-thread
  if $_thread
    frame apply 1 -q -s dump binary memory /dev/null $sp $sp+1
  end
end
document pinball-show-thread
Let the replay know which thread is selected.
end
