extern "C" int puts(const char *);
extern "C" int putchar(int);

namespace shapes {
int area(int side) { return side * side; }
int area(int width, int height) { return width * height; }
template <class T> T twice(T value) { return value + value; }
template unsigned long twice(unsigned long);
struct Box { int operator()(int) const; };
int Box::operator()(int value) const { return value; }
}

extern "C" {
static int hidden(int value) { return value + 1; }
int f(int value) { return puts("a") + putchar('b') + hidden(value); }
int __f_alias(int) __attribute__((alias("f")));
int clamp(int value) {
    if (value < 9) goto done;
    value = 9;
done:
    return value;
}
}
