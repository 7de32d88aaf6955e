package primes

import "testing"

func TestCount(t *testing.T) {
	if got := Count(1000); got != 168 {
		t.Fatalf("got %d", got)
	}
}
