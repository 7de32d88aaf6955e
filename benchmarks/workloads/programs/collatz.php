<?php
// With opcache's JIT, this runs from shared memory that is writable.
function steps(int $n): int {
    for ($steps = 0; $n != 1; $steps++) {
        $n = $n & 1 ? 3 * $n + 1 : $n >> 1;
    }
    return $steps;
}

$began = microtime(true);
for ($n = 1, $sum = 0; $n <= $argv[1]; $n++) {
    $sum += steps($n);
}
printf("%d operations, %f a second\n", $argv[1], $argv[1] / (microtime(true) - $began));
