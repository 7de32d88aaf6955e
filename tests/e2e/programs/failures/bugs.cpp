// Each case has one bug, in the function `culprit`. The first argument names the case.
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

struct Shape {
    virtual ~Shape() {}
    virtual int sides() const { return 4; }
};

static std::unique_ptr<Shape> owner;
static std::vector<Shape *> shapes;
static std::map<int, Shape *> by_number;
static volatile int sink;

[[gnu::noipa]] static void culprit(const std::string &name) {
    if (name == "deleted")
        owner.reset();
    else if (name == "grown")
        shapes.push_back(owner.get());
    else if (name == "absent")
        by_number[7];
    else
        throw std::runtime_error("no such case");
    sink = 0;
}

[[gnu::noipa]] static void use(Shape *const &shape) { sink = shape->sides(); }

int main(int, char **words) {
    const std::string name = words[1];
    owner = std::make_unique<Shape>();
    shapes.push_back(owner.get());
    Shape *&first = shapes[0];
    culprit(name);
    use(name == "absent" ? by_number.at(7) : first);
}
