/* What a C test needs of C++. */
extern "C" void throw_number(int number)
{
	throw number;
}

/* Returns the number that `body` has thrown, or zero. */
extern "C" int catch_number(void (*body)(void))
{
	try {
		body();
	} catch (int number) {
		return number;
	}
	return 0;
}
